import sys

from graphkiln.tools.cli import main

sys.exit(main())
