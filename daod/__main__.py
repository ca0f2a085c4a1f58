from daod.cli import main

main()
