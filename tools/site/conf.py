"""Sphinx's settings."""

project = html_title = "Torchbook"
extensions = ["myst_nb", "sphinx_copybutton", "sphinx.ext.githubpages"]
smartquotes = False  # a message must read as it is printed
highlight_language = "text"
exclude_patterns = ["jupyter_execute"]

myst_all_links_external = True  # doctrees.py resolves them, as they are written for the repository
myst_enable_extensions = ["attrs_block", "dollarmath", "html_image", "strikethrough"]
myst_dmath_allow_digits = myst_dmath_allow_space = False
myst_update_mathjax = False

nb_execution_mode = "off"
nb_merge_streams = True
nb_render_markdown_format = "myst"
nb_render_text_lexer = "text"
nb_code_prompt_show = "Show the code of this figure"
nb_code_prompt_hide = "Hide the code"

templates_path = ["templates"]
html_theme = "furo"
html_theme_options = {"top_of_page_buttons": list[str]()}
pygments_dark_style = "a11y-dark"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_js_files = [("ask.js", {"type": "module"})]
html_copy_source = html_show_copyright = html_use_index = False
