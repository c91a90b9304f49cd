from fracbp.cli.main import main

main()
