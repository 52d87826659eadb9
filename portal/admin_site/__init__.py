"""The Django admin site. The admin classes of the models are in scheduling/admin."""
