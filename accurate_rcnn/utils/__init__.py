"""Files, logging and transfers, which know nothing about detection."""
