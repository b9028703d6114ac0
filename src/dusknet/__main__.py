import sys

from dusknet.cli.main import main

sys.exit(main())
