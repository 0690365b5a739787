from smol.cli import main

main()
