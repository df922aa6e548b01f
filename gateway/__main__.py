from gateway.cli import main

# An engine's worker processes may import this module again.
if __name__ == "__main__":
    raise SystemExit(main())
