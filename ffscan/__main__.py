from ffscan._cli.main import main

main()
