"""Pure functions on boxes and masks, which do not depend on the backend."""
