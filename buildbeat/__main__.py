"""`python -m buildbeat`."""

from buildbeat.cli.main import main

if __name__ == "__main__":
    main()
