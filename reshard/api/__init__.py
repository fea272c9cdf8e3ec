"""One module for each public function. reshard/__init__.py exports them."""
