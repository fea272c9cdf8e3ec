"""Turn an opened source and a described target into units of work. Nothing here reads or writes."""
