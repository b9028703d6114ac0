import sys

from dusknet.cli.main import program

sys.exit(program())
