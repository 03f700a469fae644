from cdtrack.cli import main

main(prog_name="cdtrack")
