"""Finding one problem's winners: screening, racing and checking plans."""
