"""python -m refvae"""

from refvae.cli import main

raise SystemExit(main())
