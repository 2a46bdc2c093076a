"""Flags in, tables and progress out. A command imports torch only when it runs."""
