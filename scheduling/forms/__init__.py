"""Form fields and form behaviour that the admin and the portal share."""
