import onnx

GRAPH = """<ir_version: 10, opset_import: ["": 18]>
g (float[batch, 9] x) => (float[batch, 9] y) { [my_node] y = Softplus(x) }"""


def test_parameters_take_effect(run_page, tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "m.onnx")
    run_page("ort_threads", onnx_file=(str(tmp_path / "m.onnx"), "my_node"))
