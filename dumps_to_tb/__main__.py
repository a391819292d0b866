from dumps_to_tb.cli import main

if __name__ == "__main__":
    main()
