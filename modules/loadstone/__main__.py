from loadstone import main

raise SystemExit(main())
