from django.contrib.admin import apps


class ConsoleConfig(apps.SimpleAdminConfig):
    default_site = "portal.admin_site.site.Console"
