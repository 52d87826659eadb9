from django.contrib.admin import apps


class FairwayAdminConfig(apps.SimpleAdminConfig):
    default_site = "portal.admin_site.site.FairwayAdminSite"
