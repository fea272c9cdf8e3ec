"""What runs in each rank of a forward check, with torch and the frameworks."""
