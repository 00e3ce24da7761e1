import sys

from overlapse.cli._main import main

sys.exit(main())
