from benchfleet.cli.main import main

main()
