"""What jobs have used."""
