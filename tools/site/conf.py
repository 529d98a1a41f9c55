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

# What a cell printed gets no button, and a console gives its commands alone.
copybutton_selector = ":not(.stream, .text_plain) > div.highlight pre"
copybutton_prompt_text = "$ "
copybutton_line_continuation_character = "\\"
copybutton_copy_empty_lines = False

templates_path = ["templates"]
html_theme = "furo"
html_theme_options = {"top_of_page_buttons": list[str]()}
pygments_dark_style = "a11y-dark"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_js_files = [(name, {"type": "module"}) for name in ("ask.js", "side_bar.js")]
html_copy_source = html_show_copyright = html_use_index = False

linkcheck_ignore = ["(?!https?://)"]  # the tests follow the links within the site
linkcheck_anchors = False  # GitHub makes its anchors with JavaScript
linkcheck_retries = 3
