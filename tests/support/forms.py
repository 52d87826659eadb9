"""A page's forms, read from its HTML and sent as a browser without scripts would send them."""

from html.parser import HTMLParser
from urllib.parse import urljoin


class Form:
    def __init__(self, client, address, attributes):
        self.client, self.method = client, attributes.get("method", "get")
        self.action = urljoin(address, attributes.get("action", ""))
        self.data, self.buttons = {}, []

    def send(self, changes=(), **more):
        """A value of None leaves the field out, as for a box that is not ticked."""
        data = self.data | dict(changes) | more
        answer = self.client.post(self.action, {k: v for k, v in data.items() if v is not None})
        assert answer.status_code < 500
        return answer


class _Reader(HTMLParser):
    def __init__(self, client, address):
        super().__init__()
        self.client, self.address, self.forms = client, address, []
        self._form = self._select = self._area = None

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        name = given.get("name")
        if tag == "form":
            self.forms.append(form := Form(self.client, self.address, given))
            self._form = form
        elif tag == "option" and self._select:
            (name, is_single), data = self._select, self._form.data
            if is_single and ("selected" in given or name not in data):
                data[name] = [given["value"]]
            elif "selected" in given:
                data.setdefault(name, []).append(given["value"])
        elif not (self._form and name) or "disabled" in given or "__prefix__" in name:
            return
        elif tag == "button" or given.get("type") == "submit":
            self._form.buttons.append(name)
        elif tag == "select":
            self._select = name, "multiple" not in given
        elif tag == "textarea":
            self._area, self._form.data[name] = name, [""]
        elif given.get("type") not in ("checkbox", "radio", "file"):
            self._form.data.setdefault(name, []).append(given.get("value") or "")
        elif "checked" in given:
            self._form.data.setdefault(name, []).append(given.get("value", "on"))

    def handle_data(self, text):
        if self._area:
            self._form.data[self._area] = [text.removeprefix("\n").replace("\n", "\r\n")]

    def handle_endtag(self, tag):
        if tag in ("form", "select", "textarea"):
            self._select = self._area = None
            self._form = None if tag == "form" else self._form


def forms_of(answer):
    """Those that post."""
    reader = _Reader(answer.client, answer.wsgi_request.get_full_path())
    reader.feed(answer.text)
    return [form for form in reader.forms if form.method == "post"]


def form_with(answer, name):
    """The page's first form with a field or a button of that name."""
    return next(form for form in forms_of(answer) if name in (*form.data, *form.buttons))
