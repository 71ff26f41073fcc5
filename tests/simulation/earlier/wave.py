import math

from pydantic import BaseModel

from chainwright.schemas import Experiment, Series
from chainwright.starter import Adapter


class Wave(Adapter):
    domain = "WAVE"
    step_input = "dt"

    class Inputs(BaseModel):
        dt: float
        rate: float

    def run(self, inputs):
        x = range(1000)
        series = Series(name="wave", x_label="x", y_label="y", x=x, y=[math.sin(each) for each in x])
        return Experiment(outputs={"left": (1 - inputs.rate * inputs.dt) ** round(1 / inputs.dt)}, series=[series])
