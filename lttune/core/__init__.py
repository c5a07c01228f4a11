"""Problems, plans and dtypes: the words that every other part uses. Needs no GPU."""
