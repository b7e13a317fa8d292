from sffda.cli import main

main()
