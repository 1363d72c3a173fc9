import sys

from comfy_kitchen.cli import main

sys.exit(main())
