package samegraph;

import org.deeplearning4j.nn.conf.graph.ElementWiseVertex;
import org.deeplearning4j.nn.gradient.Gradient;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.graph.vertex.GraphVertex;
import org.deeplearning4j.nn.workspace.ArrayType;
import org.deeplearning4j.nn.workspace.LayerWorkspaceMgr;
import org.nd4j.common.primitives.Pair;
import org.nd4j.linalg.activations.impl.ActivationSoftmax;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.lossfunctions.impl.LossSparseMCXENT;

/** Deeplearning4j's loss, of logits and labels, as a vertex: an output layer can only come last. */
public class CrossEntropy extends ElementWiseVertex {
    private static final LossSparseMCXENT LOSS = new LossSparseMCXENT(Float.MIN_NORMAL, null);
    private static final ActivationSoftmax SOFTMAX = new ActivationSoftmax();

    public CrossEntropy() {
        super(Op.Add);
    }

    @Override
    public CrossEntropy clone() {
        return new CrossEntropy();
    }

    @Override
    public GraphVertex instantiate(
        ComputationGraph graph, String name, int index, INDArray view, boolean initialises, DataType type) {
        return new org.deeplearning4j.nn.graph.vertex.impl.ElementWiseVertex(graph, name, index, null, type) {
            @Override
            public INDArray doForward(boolean training, LayerWorkspaceMgr workspaces) {
                double mean = LOSS.computeScore(inputs[1], inputs[0], SOFTMAX, null, true);
                return workspaces.create(ArrayType.ACTIVATIONS, type, 1, 1).assign(mean);
            }

            @Override
            public Pair<Gradient, INDArray[]> doBackward(boolean truncated, LayerWorkspaceMgr workspaces) {
                INDArray gradient = LOSS.computeGradient(inputs[1], inputs[0], SOFTMAX, null);
                gradient.muli(epsilon.getDouble(0) / inputs[0].size(0));
                INDArray ofLogits = workspaces.dup(ArrayType.ACTIVATION_GRAD, gradient);
                INDArray ofLabels = workspaces.create(ArrayType.ACTIVATION_GRAD, type, inputs[1].shape());
                return new Pair<>(null, new INDArray[] {ofLogits, ofLabels});
            }
        };
    }
}
