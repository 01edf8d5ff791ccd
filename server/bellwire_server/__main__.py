from bellwire_server.cli import main

main(prog_name="bellwire")
