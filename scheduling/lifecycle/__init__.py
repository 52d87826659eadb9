"""Every change to a job. Pages, API, admin, commands and the loop all come through here."""
