"""From step messages to the tapes that rules learn from, and where those wait."""
