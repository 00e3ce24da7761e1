import sys

from overlapse._cli import main

sys.exit(main())
