from palm_flash.cli import main

main()
