import sys

from vllm_overlay.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
