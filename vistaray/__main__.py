"""`python -m vistaray`, which is the form to give `ray job submit`."""

from vistaray.jobs.cli import main

if __name__ == "__main__":
    main()
