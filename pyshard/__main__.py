from pyshard._cli import main

raise SystemExit(main())
