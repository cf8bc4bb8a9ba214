from inferenceos.cli import main

main()
