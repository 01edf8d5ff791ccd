"""One service across several machines, on Ray. Only `bellwire serve --ray` imports this."""
