from strop.cli.main import script

script()
