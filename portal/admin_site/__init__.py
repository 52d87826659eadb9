"""The Django admin site itself. The admins of the models are in scheduling/admin."""
