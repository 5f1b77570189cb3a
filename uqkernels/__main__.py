import sys

from uqkernels.cli import main

sys.exit(main())
