"""Other libraries' spellings of the public functions. Import the one that you need."""
