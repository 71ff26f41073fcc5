"""The inbox: the pages on which people answer asks and read runs."""
