"""Steps in Airflow's own UI."""


def log_in(page, username, password):
    page.locator("input[name=username]").fill(username)
    page.locator("input[name=password]").fill(password)
    page.locator("button[type=submit]").click()


def open_form(page, embedded, dag_id):
    page.goto(f"{embedded.url}/dags/{dag_id}")
    log_in(page, embedded.api.username, embedded.api.password)
    page.get_by_test_id("trigger-dag-button").click()


def type_into(page, name, text):
    """Key by key: Airflow's fields can rewrite their text after each."""
    field = page.locator(f"#element_{name}")
    field.press("Control+a")
    field.press_sequentially(text)
    field.blur()


def submit(page):
    with page.expect_response(lambda r: r.request.method == "POST" and r.url.endswith("/dagRuns")) as posted:
        page.get_by_test_id("trigger-dag-submit").press("Enter")  # An error's toast covers the button.
    return posted.value
