"""What the commands do, each a short use of the layers below."""
