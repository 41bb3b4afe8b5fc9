from agg.cli.main import main

main()
