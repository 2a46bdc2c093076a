from strop.cli.main import main

raise SystemExit(main())
