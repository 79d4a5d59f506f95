#!/usr/bin/env python
"""The `deepy` command, from a checkout: python deepy.py train.py -d configs tiny.yml"""

from megatron.run.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
