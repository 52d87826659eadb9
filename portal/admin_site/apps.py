"""The app configuration that puts Fairway's admin site in place of Django's."""

from django.contrib.admin import apps


class FairwayAdminConfig(apps.SimpleAdminConfig):
    """Django's admin app without autodiscovery, which portal/urls.py does when it is needed."""

    default_site = "portal.admin_site.site.FairwayAdminSite"
