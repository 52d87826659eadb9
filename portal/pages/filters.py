from django import template

from scheduling import units

register = template.Library()
register.filter("size", units.size_text)
register.filter("clock", units.clock)
